test('base', executable('base_test', 'base_test.cpp',
    dependencies: [base_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')
