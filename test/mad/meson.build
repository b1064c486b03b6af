# Against the shared library, so that a symbol missing from it shows.
test('mad', executable('mad_test',
    'engine_test.cpp', 'property_test.cpp', 'queries_test.cpp', 'rmpp_test.cpp',
    dependencies: [mad_shared_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit', timeout: 300)
