"""The labml dashboard: its servers, its page, and the mirror that shows run folders in it."""
