# For linux-peer, which builds the guest's image itself when it is first run.
guest_plug = executable('plug', 'plug.cpp',
  dependencies: sim_daemon_dep, override_options: test_options)
test_needs += guest_plug
