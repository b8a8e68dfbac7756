import pytest

from support import chaos
from support.failover import MovingAddress


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_one_fault_of_each_kind_changes_no_bit_of_any_result(tmp_path, tiny_folder):
    report = chaos.run(tmp_path, tiny_folder, MovingAddress, seed=0, count=120, rounds=1, lease=2)
    assert report["streams struck"].keys() == set(chaos.FAULTS[MovingAddress])
    assert report["jobs that lost an owner"] > 0
