test('app', executable('app_test', 'perf_test.cpp', 'shell_test.cpp',
    dependencies: [perf_core_dep, shell_core_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit', env: test_env)

benchmark('txonly', executable('txonly_bench', 'txonly_bench.cpp',
    cpp_args: '-DIBPMD_PERF="@0@"'.format(ibpmd_perf.full_path()),
    dependencies: benchmark_dep, override_options: test_options),
  env: test_env, depends: ibpmd_perf, timeout: 300)
