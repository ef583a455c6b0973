"""One module per job: its `Job`, and its steps. Beam is imported when the steps are applied."""
