# For programs that use the driver through the ethdev API, on a private subnet. Start at subnet.hpp.
support_deps = [base_dep, fmt_dep, gtest_dep, dpdk_dep, threads_dep]
driver_test_support_dep = declare_dependency(
  link_with: static_library('test_support',
    'frames.cpp', 'pool.cpp', 'port.cpp', 'run_tests.cpp', 'subnet.cpp',
    include_directories: test_include, dependencies: support_deps,
    override_options: ['optimization=1']),
  include_directories: test_include,
  dependencies: support_deps)
