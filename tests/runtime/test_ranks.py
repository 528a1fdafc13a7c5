import pickle

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from flamingo_data import FlamingoDataError, gather_states
from flamingo_data.runtime.ranks import find_rank
from tests.support.streams import number_loader, number_shards, numbers

TORCHRUN = {"RANK": 2, "WORLD_SIZE": 4}
SBATCH = {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_JOB_ID": 1}


@pytest.fixture
def launch(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        ({}, {}, (0, 1)),
        (TORCHRUN, {}, (2, 4)),
        (TORCHRUN, {"world_size": 4}, (2, 4)),
        (TORCHRUN, {"world_size": 1}, (0, 1)),
        (TORCHRUN, {"rank": 1, "world_size": 2}, (1, 2)),
        ({"HOROVOD_RANK": 1, "HOROVOD_SIZE": 3}, {}, (1, 3)),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 3}, {}, (1, 3)),
        ({"PMI_RANK": 1, "PMI_SIZE": 3}, {}, (1, 3)),
        ({**SBATCH, "SLURM_STEP_ID": 0, "SLURM_PROCID": 5}, {}, (5, 8)),
        ({**SBATCH, "SLURM_STEP_ID": 0, **TORCHRUN}, {}, (2, 4)),
        (SBATCH, {}, (0, 1)),
        ({**SBATCH, "SLURM_STEP_ID": 4294967290}, {}, (0, 1)),  # The shell that salloc opens.
        ({**SBATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}, {}, (0, 1)),
        ({**SBATCH, "SLURM_STEP_ID": 0, "SLURM_PROCID": 5, "WORLD_SIZE": 8}, {}, (5, 8)),
        ({"WORLD_SIZE": 4}, {"rank": 3}, (3, 4)),
        ({"WORLD_SIZE": 1}, {}, (0, 1)),
    ],
)
def test_the_rank_is_found(variables, given, expected, launch):
    launch(variables)
    assert find_rank(**given) == expected


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ({}, {"world_size": 2}, "no rank"),
        (TORCHRUN, {"world_size": 8}, "WORLD_SIZE says 4"),
        ({"RANK": "x"}, {}, "RANK"),
        ({"WORLD_SIZE": 4}, {}, "no rank"),
        ({**SBATCH, "SLURM_STEP_ID": 0, "WORLD_SIZE": 32}, {}, "no rank"),  # Each task will start four processes.
        ({}, {"group": "dp"}, "ProcessGroup"),
    ],
)
def test_a_doubtful_rank_is_an_error(variables, given, message, launch):
    launch(variables)
    with pytest.raises(FlamingoDataError, match=message):
        find_rank(**given)


@pytest.fixture
def shards(tmp_path):
    return number_shards(tmp_path, [8] * 8)


def test_one_state_is_not_passed_off_as_all(shards, launch):
    alone, one_of_two = number_loader(shards), number_loader(shards, rank=0, world_size=2)
    assert gather_states(alone.stats()) == [alone.stats()]
    for state in one_of_two, one_of_two.state_dict():
        with pytest.raises(FlamingoDataError, match="no process group"):
            gather_states(state)
    launch(TORCHRUN)
    assert gather_states(alone) == [alone.state_dict()]
    with pytest.raises(FlamingoDataError, match="no process group"):
        gather_states(alone.stats())


def test_indexing_names_the_adapters(shards):
    with pytest.raises(TypeError, match=r"flamingo_data\.integrations"):
        next(iter(DataLoader(number_loader(shards))))


class Wrapped(IterableDataset):
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return iter(self.loaders[get_worker_info().id % len(self.loaders)])


def in_workers(workers, *loaders):
    return numbers(DataLoader(Wrapped(*loaders), None, num_workers=workers, multiprocessing_context="fork"))


@pytest.mark.parametrize("place", [{}, {"rank": 0, "world_size": 2}])
def test_workers_that_would_each_give_every_batch_are_refused(shards, place):
    with pytest.raises(FlamingoDataError, match="every batch would come 2 times"):
        in_workers(2, number_loader(shards, **place))


@pytest.mark.filterwarnings("ignore:A DataLoader's worker")
def test_one_worker_or_a_rank_for_each_is_allowed(shards):
    assert in_workers(1, number_loader(shards)) == numbers(number_loader(shards))
    halves = [number_loader(shards, rank=rank, world_size=2, evaluate=True) for rank in range(2)]
    assert sorted(in_workers(2, *halves)) == list(range(64))


@pytest.mark.filterwarnings("ignore:A DataLoader's worker")
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_new_worker_does_not_repeat_the_epoch_of_the_last(shards, start_method):
    batches = DataLoader(Wrapped(number_loader(shards)), None, num_workers=1, multiprocessing_context=start_method)
    assert numbers(batches)
    with pytest.raises(FlamingoDataError, match="the same batches would come again"):
        numbers(batches)


@pytest.mark.filterwarnings("ignore:A DataLoader's worker")
def test_workers_may_go_on_or_repeat_where_that_is_meant(shards):
    direct, loader = number_loader(shards), number_loader(shards)
    first, second = numbers(direct), numbers(direct)
    batches = DataLoader(Wrapped(loader), None, num_workers=1, multiprocessing_context="fork", persistent_workers=True)
    assert [numbers(batches), numbers(batches)] == [first, second]
    assert numbers(pickle.loads(pickle.dumps(loader))) == first
    loader.set_epoch(0)
    assert in_workers(1, loader) == first
    evaluation = number_loader(shards, evaluate=True)
    assert in_workers(1, evaluation) == in_workers(1, evaluation)
