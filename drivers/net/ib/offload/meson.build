offload_sources = files('rss.cpp', 'rx_offload.cpp', 'toeplitz.cpp', 'tx_offload.cpp')
