test('ib', executable('ib_test', 'ib_test.cpp',
    dependencies: [ib_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')
