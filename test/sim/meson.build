sim_test_deps = [sim_control_dep, threads_dep, dependency('libibverbs')]
sim_test_support = static_library('sim_test_support', 'subnet.cpp', 'ud_port.cpp',
  include_directories: test_include, dependencies: sim_test_deps,
  override_options: ['optimization=2'])

sim_test = executable('sim_test', 'adapter_test.cpp', 'faults_test.cpp', 'formats_test.cpp',
  'processes_test.cpp', 'program_test.cpp', 'round_trip_test.cpp',
  cpp_args: '-DIBPMD_CONFIG_DIR="@0@"'.format(meson.project_source_root() / 'config'),
  include_directories: test_include, link_with: sim_test_support,
  dependencies: [sim_test_deps, sim_daemon_dep, gtest_main_dep, dependency('libibumad'),
                 dependency('libmlx5')],
  override_options: test_options)
test('sim_formats', sim_test, args: '--gtest_filter=Topology.*:Wire.*',
  protocol: 'gtest', suite: 'unit', env: test_env)
test('sim', sim_test, args: '--gtest_filter=-Topology.*:Wire.*',
  protocol: 'gtest', suite: 'sim', env: test_env, depends: sim_targets, timeout: 600)

benchmark('sim', executable('sim_bench', 'sim_bench.cpp',
    include_directories: test_include, link_with: sim_test_support,
    dependencies: [sim_test_deps, benchmark_dep]),
  env: test_env, depends: sim_targets, timeout: 300)
