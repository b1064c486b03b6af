test('ipoib', executable('ipoib_test',
    'fake_subnet.cpp', 'frames.cpp', 'script.cpp',
    'capture_test.cpp', 'control_test.cpp', 'four_at_once_test.cpp', 'group_test.cpp',
    'neighbour_test.cpp', 'other_stacks_test.cpp', 'property_test.cpp', 'translation_test.cpp',
    dependencies: [ipoib_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit', env: test_env, timeout: 300)
