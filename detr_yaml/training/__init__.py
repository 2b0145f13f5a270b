"""The job, the loop, the step and the run folder."""
