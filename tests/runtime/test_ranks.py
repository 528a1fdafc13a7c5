import pytest

from flamingo_data import FlamingoDataError
from flamingo_data.runtime.ranks import find_rank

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
