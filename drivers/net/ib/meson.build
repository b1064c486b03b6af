# As system headers, because DPDK's are not clean C++20.
libdpdk = dependency('libdpdk', version: '>=22.11', include_type: 'system')
dpdk_dep = declare_dependency(dependencies: libdpdk, compile_args: '-DALLOW_EXPERIMENTAL_API')
verbs_deps = [dependency('libibverbs', include_type: 'system'),
              dependency('libmlx5', include_type: 'system')]
# libdpdk.pc lists no driver libraries, and a bus counts as a driver.
bus_vdev_dep = cxx.find_library('rte_bus_vdev', dirs: libdpdk.get_variable('libdir'))

sdk = run_command(meson.project_source_root() / 'scripts' / 'sdk-headers.sh',
  meson.project_build_root() / 'dpdk-sdk', check: false,
  env: get_option('sdk_dir') == '' ? {} : {'IBPMD_SDK_DIR': get_option('sdk_dir')})
if sdk.returncode() != 0
  error(sdk.stderr())
endif
sdk_dir = sdk.stdout().strip()

driver_include = include_directories('.')

driver_internal_dep = declare_dependency(
  include_directories: driver_include,
  # rte_ring's C11 form is the same code on x86, and ThreadSanitizer can follow it.
  compile_args: ['-DALLOW_INTERNAL_API', '-DRTE_USE_C11_MEM_MODEL', '-isystem' + sdk_dir],
  dependencies: [dpdk_dep, bus_vdev_dep, verbs_deps, dependency('numa'), ipoib_dep, mad_dep,
                 fmt_dep, threads_dep])

offload_sources = files('rx/offloads.cpp', 'rx/rss.cpp', 'rx/toeplitz.cpp', 'simd.cpp',
  'tx/offloads.cpp')
driver_sources = offload_sources + files(
  'compat/version_check.cpp',
  'control/lifecycle.cpp',
  'control/notifier.cpp',
  'control/port_monitor.cpp',
  'control/recovery.cpp',
  'control/services.cpp',
  'control/status_board.cpp',
  'control_thread.cpp',
  'data_path.cpp',
  'devargs.cpp',
  'ethdev/filter_ops.cpp',
  'ethdev/flow_ops.cpp',
  'ethdev/information.cpp',
  'ethdev/interrupt_ops.cpp',
  'ethdev/lifecycle_ops.cpp',
  'ethdev/queue_ops.cpp',
  'ethdev/statistics.cpp',
  'ethdev/vdev.cpp',
  'exception_ring.cpp',
  'fabric/fabric_link.cpp',
  'fabric/group_users.cpp',
  'fabric/memberships.cpp',
  'fabric/network.cpp',
  'fabric/send_resources.cpp',
  'flow/parse.cpp',
  'flow/table.cpp',
  'gate.cpp',
  'hca/adapter.cpp',
  'hca/command_thread.cpp',
  'hca/device.cpp',
  'hca/endpoint.cpp',
  'hca/handles.cpp',
  'hca/self_check.cpp',
  'inspection.cpp',
  'log.cpp',
  'memory/memory_map.cpp',
  'memory/quarantine.cpp',
  'memory/regions.cpp',
  'memory/shared.cpp',
  'multiprocess/primary.cpp',
  'multiprocess/secondary.cpp',
  'port.cpp',
  'port_state.cpp',
  'receivers.cpp',
  'rte_pmd_ib.cpp',
  'rx/framer.cpp',
  'rx/qp.cpp',
  'rx/queue.cpp',
  'telemetry.cpp',
  'tx/full_path.cpp',
  'tx/qp.cpp',
  'tx/queue.cpp',
  'tx/waiting_room.cpp',
)

# DPDK's -march also tunes for that old processor, which splits every 32-byte move in two. And the
# burst loops have their own vector code, which GCC would add to at a loss.
burst_args = cxx.get_supported_arguments('-fno-tree-vectorize', '-mno-avx256-split-unaligned-load',
  '-mno-avx256-split-unaligned-store')
# Newer versions of meson ask for bounds checks in the standard library, even in a release build.
if not get_option('debug') or tuned_subproject
  burst_args += '-U_GLIBCXX_ASSERTIONS'
endif

net_ib_archive = static_library('rte_net_ib', driver_sources,
  cpp_args: burst_args,
  dependencies: driver_internal_dep,
  # Most of the time to compile a file goes to DPDK's headers, so this takes a third as long.
  # Meson 1.0 looks for one object too many if the size divides the number of files.
  override_options: ['unity=on', 'unity_size=12'],
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
  install: true)

net_ib_lib = shared_library('rte_net_ib', 'compat/second_dpdk.c',
  # It runs before the PLT or a sanitizer is ready.
  c_args: ['-fno-plt', '-fno-sanitize=all', '-fno-builtin',
           '-DIBPMD_DPDK_VERSION="@0@"'.format(libdpdk.version())],
  objects: net_ib_archive.extract_all_objects(recursive: false),
  dependencies: driver_internal_dep,
  link_language: 'cpp',
  # Never unloaded: DPDK keeps its callbacks, and an abandoned thread may still be running it.
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'version.map',
              '-Wl,-z,nodelete'],
  link_depends: 'version.map',
  version: meson.project_version(),
  install_rpath: '$ORIGIN',
  install: true)
install_headers('rte_pmd_ib.h')

# A constructor registers the driver and nothing need refer to it, so --as-needed would drop it.
net_ib_dep = declare_dependency(link_with: net_ib_lib, include_directories: driver_include,
  link_args: '-Wl,--push-state,--no-as-needed,@0@,--pop-state'.format(net_ib_lib.full_path()),
  dependencies: dpdk_dep)
meson.override_dependency('ibpmd', declare_dependency(dependencies: [net_ib_dep, mad_dep]))

static_library('rte_net_ib_anchor', 'compat/anchor.c', dependencies: dpdk_dep, pic: true,
  install: true)

# Two files, as DPDK has, because the archives of --static must come before the shared libraries,
# which are then not needed. Each group is one word, because build systems reorder separate ones.
pkgconfig = import('pkgconfig')
pkgconfig.generate(name: 'ibpmd-libs',
  description: 'A part of ibpmd.pc; use that instead',
  requires: 'libdpdk',
  requires_private: ['libibverbs', 'libmlx5', 'libibumad', 'fmt', 'numa'],
  libraries: ['-L${libdir}',
              '-Wl,--push-state,--whole-archive,-lrte_net_ib_anchor,--no-whole-archive,' +
                '--as-needed,-lrte_net_ib,-libpmd-mad,--pop-state'],
  libraries_private: ['-lstdc++', '-lm'])
pkgconfig.generate(name: 'ibpmd',
  description: 'DPDK for InfiniBand: the net_ib driver and the MAD library',
  requires: 'ibpmd-libs',
  libraries_private: ['-L${libdir}',
    '-Wl,--push-state,--whole-archive,-l:librte_net_ib.a,-l:libibpmd-mad.a,--pop-state'])
