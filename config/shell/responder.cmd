# Answers ping for the port's addresses, until Ctrl-C.
set fwd icmpecho
start
wait
stop
