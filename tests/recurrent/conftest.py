from tests.models import run_operators_on_this_thread

run_operators_on_this_thread()
