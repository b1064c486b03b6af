ipoib_frames = static_library('ipoib_frames', 'frames.cpp',
  dependencies: ipoib_dep, override_options: test_options)
ipoib_test = {'link_with': ipoib_frames, 'dependencies': [ipoib_dep, gtest_main_dep],
              'override_options': test_options}

test('ipoib', executable('ipoib_test', 'fake_subnet.cpp', 'script.cpp',
    'capture_test.cpp', 'control_test.cpp', 'four_at_once_test.cpp', 'group_test.cpp',
    'neighbour_test.cpp', 'other_stacks_test.cpp', 'property_test.cpp', 'steering_test.cpp',
    'translation_test.cpp',
    kwargs: ipoib_test),
  protocol: 'gtest', suite: 'unit', env: test_env, timeout: 300)
test('ipoib-threaded', executable('ipoib_threaded_test', 'threaded_test.cpp', kwargs: ipoib_test),
  protocol: 'gtest', suite: ['unit', 'threaded'], timeout: 300)
