# Sends full frames to 10.0.0.2 for two seconds.
set fwd txonly
set txip 10.0.0.2
set txpkts 1514
start
show rates count 2
stop
