# The independent decoder that ours is compared with, and the benchmark's peer.
libibmad_dep = dependency('libibmad')

# Against the shared library, so that a symbol missing from it shows.
test('mad', executable('mad_test',
    'engine_test.cpp', 'property_test.cpp', 'queries_test.cpp', 'rmpp_test.cpp',
    dependencies: [mad_shared_dep, libibmad_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit', timeout: 300)

test('mad_diagnosis', executable('mad_diagnosis_test', 'diagnosis_test.cpp',
    dependencies: [mad_shared_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')

test('mad_on_a_subnet', executable('mad_subnet_test', 'subnet_test.cpp',
    dependencies: [mad_shared_dep, driver_test_support_dep], override_options: test_options),
  protocol: 'gtest', env: test_env, depends: test_needs, suite: 'threaded', is_parallel: false,
  timeout: 300)

# For test/e2e/test_mad_*.py.
test_needs += executable('mad-probe', 'probe.cpp',
  dependencies: [mad_shared_dep, libibmad_dep, fmt_dep], override_options: test_options)

benchmark('mad', executable('mad_bench', 'bench.cpp',
    dependencies: [mad_dep, libibmad_dep, benchmark_dep, driver_test_support_dep]),
  env: test_env, depends: test_needs, timeout: 600)
