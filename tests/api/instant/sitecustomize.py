"""With this folder on PYTHONPATH, a command and its workers have only the instant analyzer."""

from tests.api.cohorts import use_instant_analyzer

use_instant_analyzer(setattr)
