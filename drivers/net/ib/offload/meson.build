offload_sources = []
