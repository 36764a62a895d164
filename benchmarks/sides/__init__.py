"""A module for each way to do a job, with a function `run(job, scratch) -> Result`."""
