"""Starting the ranks of a job on this host: `tensorwire run` and `tw.spawn`."""
