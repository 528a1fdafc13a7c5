"""One test for each row of the table in docs/guides/epochs.md."""

import warnings

import pytest

from tests.support.streams import number_loader, number_shards, take

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return number_shards(tmp_path_factory.mktemp("numbers"), [30] * 6, is_bad=lambda n: n % 4 == 0)


@pytest.fixture(params=[0, 2], ids=["inline", "process"])
def make(request, shards):
    return lambda **options: number_loader(shards, workers=request.param, window_samples=8, **options)


@pytest.fixture
def stream(shards):
    return list(number_loader(shards, window_samples=8, batches_per_epoch=20))


def state_after(loader, batches):
    take(loader, batches)
    return loader.state_dict()


def test_the_next_epoch_continues_the_stream(make, stream):
    loader = make()
    assert list(loader) == stream[:5]
    loader.set_epoch(1)
    assert list(loader) == stream[5:10]
    assert list(loader) == stream[10:15]
    assert loader.epoch == 2


def test_a_zipped_loader_that_never_sees_its_end_continues_too(make, stream):
    loader = make()
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert [batch for _, batch in zip(range(5), loader)] == stream[5 * epoch : 5 * epoch + 5]


@pytest.mark.parametrize("received", [7, 10])
def test_setting_the_epoch_already_begun_replays_it(make, stream, received):
    loader = make()
    take(loader, received)
    loader.set_epoch(1)
    assert list(loader) == stream[5:10]


def test_iterating_after_a_break_gives_the_rest_of_the_epoch(make, stream):
    loader = make()
    take(loader, 2)
    assert list(loader) == stream[2:5]


def test_the_epoch_after_a_break_follows_the_last_batch_received(make, stream):
    loader = make()
    take(loader, 2)
    loader.set_epoch(1)
    assert list(loader) == stream[2:7]


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_mid_epoch_state_gives_the_rest_of_the_epoch(make, stream, sets_epoch):
    loader = make()
    loader.load_state_dict(state_after(make(), 7))
    if sets_epoch:
        loader.set_epoch(1)
    assert (loader.epoch, loader.batches_done) == (1, 2)
    assert list(loader) == stream[7:10]
    loader.set_epoch(1)
    assert list(loader) == stream[5:10]


@pytest.mark.parametrize("epoch", [None, 0, 1])
@pytest.mark.parametrize("mode", ["continue", "restart"])
def test_a_state_from_an_epochs_end_gives_the_next_epoch(make, epoch, mode):
    first, loader = make(epoch_mode=mode), make(epoch_mode=mode)
    loader.load_state_dict(state_after(first, 5))
    if epoch is not None:
        loader.set_epoch(epoch)
    assert loader.batches_done == 0
    assert list(loader) == list(first)


@pytest.mark.parametrize("epoch", [1, 7])
def test_a_jump_is_reproducible_and_warns_once(make, stream, epoch):
    def jump(loader):
        loader.set_epoch(epoch)
        with pytest.warns(UserWarning, match=f"epoch {epoch} without a saved state.*state_dict"):
            return list(loader)

    loader = make()
    assert stream[5:10] != jump(loader) == jump(make()) != stream[:5]
    loader.set_epoch(20)
    assert len(list(loader)) == 5


def test_setting_the_epoch_before_loading_its_state_does_not_warn(make, stream):
    loader = make()
    loader.set_epoch(2)
    loader.load_state_dict(state_after(make(), 12))
    assert list(loader) == stream[12:15]


def test_in_restart_mode_an_epoch_depends_on_its_number_alone(make):
    loader = make(epoch_mode="restart")
    epochs = [list(loader) for _ in range(3)]
    for epoch in (2, 1):
        jumper = make()
        jumper.set_epoch(epoch)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert list(jumper) == epochs[epoch]
        loader.set_epoch(epoch)
        assert take(loader, 2) == epochs[epoch][:2]
    resumed = make(epoch_mode="restart")
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 8) == epochs[1][2:] + epochs[2]
