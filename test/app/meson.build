test('app', executable('app_test', 'perf_test.cpp', 'shell_test.cpp',
    dependencies: [perf_core_dep, shell_core_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit', env: test_env)

benchmark('txonly', executable('txonly_bench', 'txonly_bench.cpp',
    cpp_args: '-DIBPMD_PERF="@0@"'.format(ibpmd_perf.full_path()),
    dependencies: benchmark_dep, override_options: test_options),
  env: test_env, depends: ibpmd_perf, timeout: 300)

# Its rows share subnets that are slow to bring up, so they run in order.
benchmark('fabric', executable('fabric_bench', 'fabric_bench.cpp',
    cpp_args: '-DIBPMD_SHELL="@0@"'.format(ibpmd_shell.full_path()),
    include_directories: test_include, link_with: sim_test_support,
    dependencies: [sim_test_deps, benchmark_dep, fmt_dep], override_options: test_options),
  args: '--benchmark_enable_random_interleaving=false',
  env: test_env, depends: [ibpmd_shell, sim_targets], timeout: 900)
