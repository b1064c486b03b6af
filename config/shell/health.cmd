# What to look at first, and what to attach to a bug.
show ib
show addresses
show neighbours
show groups
show port xstats all nonzero
show counters
show fabric
