from tests.props.conftest import make_adapted_model  # noqa: F401
from tests.runs.conftest import corpus_directory, make_fit_arguments, run_fit  # noqa: F401
from tests.runs.test_strategies import build_fit_command, single_process_runs  # noqa: F401
from tests.test_benchmarks import job_configs  # noqa: F401
from tests.xprompt.conftest import make_xprompt_model  # noqa: F401
