fs = import('fs')
# Relative to the program, so that an installed tree can be moved.
bin_depth = get_option('bindir').split('/').length()
to_prefix = ''
foreach level : range(bin_depth)
  to_prefix += '../'
endforeach
preload_name = fs.name(sim_preload.full_path())

sim_exe = executable('ibpmd-sim', 'arguments.cpp', 'main.cpp',
  cpp_args: [
    '-DIBPMD_SIM_BUILT_PRELOAD="../../lib/sim/@0@"'.format(preload_name),
    '-DIBPMD_SIM_INSTALLED_PRELOAD="@0@"'.format(to_prefix / get_option('libdir') / preload_name),
  ],
  dependencies: sim_daemon_dep,
  link_depends: sim_preload,
  override_options: sim_daemon_options,
  install: true)
sim_targets = [sim_exe, sim_preload]
