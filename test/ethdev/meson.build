ethdev_packets = static_library('ethdev_packets', 'packets.cpp',
  include_directories: test_include, dependencies: dpdk_dep, override_options: test_options)

test('offload', executable('offload_test', 'offload_unit_test.cpp', 'simple_mbufs_unit_test.cpp',
    'rss_unit_test.cpp', offload_sources,
    include_directories: [test_include, driver_include], link_with: ethdev_packets,
    dependencies: [base_dep, dpdk_dep, fmt_dep, gtest_main_dep, threads_dep],
    override_options: test_options),
  protocol: 'gtest', suite: ['unit', 'threaded'])

ethdev_test_deps = [driver_test_support_dep, net_ib_dep, sim_control_dep]
ethdev_fixture = static_library('ethdev_fixture', 'fixture.cpp',
  dependencies: ethdev_test_deps, link_with: ethdev_packets, override_options: test_options)

ethdev_test = executable('ethdev_test', 'bond_test.cpp', 'closing_test.cpp',
  'features_test.cpp', 'flow_test.cpp', 'lifecycle_test.cpp', 'main.cpp', 'steering_test.cpp',
  'memory_test.cpp', 'offload_test.cpp', 'queues_test.cpp', 'surface_test.cpp',
  'thread_sanitizer.cpp', 'threaded_test.cpp',
  dependencies: [ethdev_test_deps,
                 cxx.find_library('rte_net_bond', dirs: libdpdk.get_variable('libdir'))],
  link_with: ethdev_fixture, override_options: test_options)
# A program of its own, because it replaces malloc.
fast_path_test = executable('fast_path_test', 'fast_path_test.cpp',
  dependencies: ethdev_test_deps, link_with: ethdev_fixture, export_dynamic: true,
  override_options: test_options)

on_subnet = {'protocol': 'gtest', 'env': test_env, 'depends': test_needs, 'timeout': 600}
test('ethdev', ethdev_test, args: '--gtest_filter=-Threaded.*:OnHugepages.*:*RoundsOf*',
  suite: 'ethdev', kwargs: on_subnet)
test('ethdev-rounds', ethdev_test, args: ['--no-fork-protection', '--gtest_filter=*RoundsOf*'],
  suite: 'ethdev', kwargs: on_subnet)
test('ethdev-threaded', ethdev_test, args: '--gtest_filter=Threaded.*',
  suite: ['ethdev', 'threaded'], kwargs: on_subnet)
test('ethdev-fast-path', fast_path_test, suite: 'ethdev', kwargs: on_subnet)
