"""All that works around labml 0.5.3's faults, or touches its internals. Importing this applies the fixes."""

from .configs import IsolatedConfigs, is_config, publish
from .experiment import commit, mark_interrupted, move_run, restarted_folder, run_folder, server_elsewhere
from .logs import logging_to
from .metrics import is_printed, is_training, track_quietly, tracking
from .project import dashboard_folder, project_folders
from .tables import Tables, added_options, fork, is_ours, own_members, restore_options

__all__ = [
    "IsolatedConfigs", "Tables", "added_options", "commit", "dashboard_folder", "fork", "is_config", "is_ours",
    "is_printed", "is_training", "logging_to", "mark_interrupted", "move_run", "own_members", "project_folders",
    "publish", "restarted_folder", "restore_options", "run_folder", "server_elsewhere", "track_quietly", "tracking",
]  # fmt: skip
