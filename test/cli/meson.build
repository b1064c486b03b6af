test('cli', executable('cli_test', 'cli_test.cpp', include_directories: test_include,
    dependencies: [cli_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')
