# Kinds of kernel and adapter that the simulator's default host is not.
test('hosts', executable('hosts_test', 'adapters_test.cpp', 'umad_test.cpp',
    dependencies: [rig_dep, mad_shared_dep, verbs_deps, dependency('libibumad')],
    override_options: test_options),
  protocol: 'gtest', env: test_env, depends: test_needs, suite: 'driver', timeout: 300)
