# The simulator only reads these libraries' headers, for the formats of commands and rings.
verbs_headers_dep = dependency('libibverbs').partial_dependency(compile_args: true, includes: true)
sim_common_sources = files('common/client.cpp', 'common/system.cpp')

# It stands for the kernel and the hardware, and is loaded into OpenSM and other stock programs, so
# it is never built with a sanitizer. Its DMA is memcpy(), which AddressSanitizer still checks.
sim_preload = shared_library('ibpmd-sim-preload', sim_common_sources,
  'adapter/adapter.cpp', 'adapter/completion_queue.cpp', 'adapter/event_queue.cpp',
  'adapter/links.cpp', 'adapter/memory.cpp', 'adapter/mlx4.cpp', 'adapter/mlx5.cpp',
  'adapter/queue_pair.cpp', 'adapter/verbs_context.cpp',
  'preload/control.cpp', 'preload/device_thread.cpp', 'preload/host.cpp',
  'preload/interpose.cpp', 'preload/sysfs.cpp', 'preload/umad.cpp', 'preload/verbs.cpp',
  # The fortified wrappers and the 64-bit aliases would clash with our open() and read().
  cpp_args: ['-fno-sanitize=all', '-U_FORTIFY_SOURCE', '-U_FILE_OFFSET_BITS'],
  link_args: ['-fno-sanitize=all', '-Wl,-z,nodelete'],
  dependencies: [base_dep, threads_dep, verbs_headers_dep, cxx.find_library('dl', required: false)],
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=2'],
  install: true)
sim_control_dep = declare_dependency(link_with: sim_preload, dependencies: base_dep)

sim_daemon_options = ['optimization=1']
sim_daemon_deps = [cli_dep, threads_dep, verbs_headers_dep, dependency('jansson')]
sim_daemon_dep = declare_dependency(
  link_with: static_library('ibpmd-sim-daemon', sim_common_sources,
    'fabric/fabric.cpp', 'fabric/model.cpp', 'fabric/pma.cpp', 'fabric/sma.cpp', 'fabric/text.cpp',
    'fabric/topology.cpp', 'fabric/topology_file.cpp', 'fabric/traps.cpp', 'fabric/wire.cpp',
    'kernel/mad_agent.cpp', 'kernel/mad_layer.cpp', 'kernel/rmpp.cpp', 'kernel/umad_file.cpp',
    'daemon/cable.cpp', 'daemon/captures.cpp', 'daemon/lids.cpp', 'daemon/sm_options.cpp',
    'daemon/link_faults.cpp',
    'daemon/environment.cpp', 'daemon/faults.cpp', 'daemon/loop.cpp', 'daemon/managers.cpp',
    'daemon/plan.cpp', 'daemon/processes.cpp', 'daemon/server.cpp', 'daemon/session.cpp',
    'daemon/status.cpp', 'daemon/subnet.cpp', 'daemon/sysfs.cpp',
    dependencies: sim_daemon_deps,
    override_options: sim_daemon_options),
  dependencies: sim_daemon_deps)
