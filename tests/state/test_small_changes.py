"""Changes that leave a source with very little: nothing of its pass, or far fewer blocks than it had."""

from tests.support.streams import number_loader, number_shards, numbers, take


def resumed(earlier, shards, **keys):
    loader = number_loader(shards, on_change="continue", **keys)
    loader.load_state_dict([earlier.state_dict()])
    return loader


def test_the_end_of_a_pass_that_a_change_has_emptied_is_no_batch_and_no_fault(tmp_path, caplog):
    keys = {"epoch_mode": "pass", "batches_per_epoch": None, "batch_size": 1}
    both, small = number_shards(tmp_path, [2, 200]), f"{tmp_path}/000.tar"
    first, seen = number_loader(both, **keys), set()
    while not seen >= {0, 1}:
        seen.update(numbers(take(first, 1)))
    assert len(seen) < 202
    taking, skipping = resumed(first, small, **keys), resumed(first, small, **keys)
    batches = take(taking, 3)
    skipping.skip(1)
    assert (skipping.step, take(skipping, 2)) == (first.step + 1, batches[1:])
    assert "no usable sample" not in caplog.text


def test_empty_slices_that_many_lanes_have_left_are_not_taken_for_a_pass_without_samples(tmp_path):
    shards = number_shards(tmp_path, [2])
    first = number_loader(shards, shuffle="shards", lanes=8, batch_size=8)
    before = numbers(take(first, 1))
    after = numbers(take(resumed(first, shards, lanes=1, batch_size=1), 100))
    assert set(before) == set(after) == {0, 1}
