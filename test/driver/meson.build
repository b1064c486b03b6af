test('devargs', executable('devargs_test', 'devargs_test.cpp',
    meson.project_source_root() / 'drivers/net/ib/devargs.cpp',
    dependencies: [driver_internal_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')

test('hca_paths', executable('hca_paths_test', 'hca_paths_test.cpp',
    dependencies: [driver_test_support_dep, net_ib_dep, sim_control_dep],
    override_options: test_options),
  protocol: 'gtest', env: test_env, depends: test_needs, suite: 'driver', timeout: 300)
