# Dask's settings for kmedist's workers. Copy this to /etc/dask/ or ~/.config/dask/ on each.
distributed:
  nanny:
    # With Dask's own values, glibc maps every temporary array afresh, which can take a third of the time.
    pre-spawn-environ:
      MALLOC_TRIM_THRESHOLD_: 67108864
      MALLOC_MMAP_THRESHOLD_: 33554432
      ARROW_DEFAULT_MEMORY_POOL: system
  # Dask's own shuffle buffers would fill a worker of 1 GB.
  p2p:
    comm: {buffer: 32MiB}
    storage: {buffer: 32MiB}
