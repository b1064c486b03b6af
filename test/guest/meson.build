# For linux-peer, which builds the guest's image itself when it is first run.
guest_plug = executable('plug', 'plug.cpp',
  dependencies: sim_daemon_dep, override_options: test_options)
test_needs += guest_plug

# What the suite `kernel` runs inside the guest, beside the product's own programs.
guest_programs = [
  executable('kernel-probe', 'programs/probe.c', 'programs/probe_rmpp.c', 'programs/probe_umad.c',
    'programs/probe_verbs.c',
    c_args: '-D_GNU_SOURCE', dependencies: [umad_dep, verbs_deps[0]], override_options: test_options),
  executable('mad-echo', 'programs/mad_echo.cpp',
    dependencies: [mad_shared_dep, fmt_dep], override_options: test_options),
  executable('forking-echo', 'programs/forking_echo.c',
    c_args: '-D_GNU_SOURCE', dependencies: dpdk_dep),
]
