import pytest

from benchmarks.cases import BENCHMARKS
from tests.gpu import GPU, requires_gpu
from tests.test_benchmarks import assert_implementations_match

pytestmark = requires_gpu


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
def test_xprops_outputs_match_both_baselines(job_configs, tmp_path, benchmark_name):
    assert_implementations_match(benchmark_name, job_configs[benchmark_name] | {"device": GPU}, tmp_path)
