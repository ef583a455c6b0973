"""A folder per job, with all that is particular to it. `recordmill.pipelines` assembles them."""
