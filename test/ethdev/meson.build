ethdev_packets = static_library('ethdev_packets', 'packets.cpp',
  include_directories: test_include, dependencies: dpdk_dep, override_options: test_options)

test('offload', executable('offload_test', 'offload_unit_test.cpp', 'rss_unit_test.cpp',
    offload_sources,
    include_directories: [test_include, driver_include], link_with: ethdev_packets,
    dependencies: [base_dep, dpdk_dep, fmt_dep, gtest_main_dep, threads_dep],
    override_options: test_options),
  protocol: 'gtest', suite: ['unit', 'threaded'])
