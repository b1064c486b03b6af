test('devargs', executable('devargs_test', 'devargs_test.cpp',
    meson.project_source_root() / 'drivers/net/ib/devargs.cpp',
    dependencies: [driver_internal_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')

test('waiting_room', executable('waiting_room_test', 'waiting_room_test.cpp',
    meson.project_source_root() / 'drivers/net/ib/tx/waiting_room.cpp',
    dependencies: [driver_internal_dep, gtest_main_dep], override_options: test_options),
  protocol: 'gtest', suite: 'unit')

hca_paths_test = executable('hca_paths_test', 'hca_paths_test.cpp', 'simd_levels_test.cpp',
  dependencies: [driver_test_support_dep, net_ib_dep, sim_control_dep],
  override_options: test_options)
on_a_subnet = {'protocol': 'gtest', 'env': test_env, 'depends': test_needs, 'suite': 'driver',
               'timeout': 300}
test('hca_paths', hca_paths_test, kwargs: on_a_subnet)
test('hca_paths-grh', hca_paths_test, args: ['--grh-required', '--gtest_filter=SimdLevels.*Alike'],
  kwargs: on_a_subnet)

test('memberships', executable('memberships_test', 'memberships_test.cpp',
    meson.project_source_root() / 'drivers/net/ib/fabric/group_users.cpp',
    meson.project_source_root() / 'drivers/net/ib/fabric/memberships.cpp',
    include_directories: driver_include, dependencies: [ipoib_dep, gtest_main_dep],
    override_options: test_options + ['unity=on']),
  protocol: 'gtest', suite: 'unit')

# It single-steps with x86's trap flag, and would abandon a sanitizer's own code too.
if host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') in ['none', '']
  test('killed_burst', executable('killed_burst_test', 'killed_burst_test.cpp',
      link_whole: net_ib_archive,
      dependencies: [driver_test_support_dep, driver_internal_dep, sim_control_dep],
      override_options: test_options),
    kwargs: on_a_subnet + {'timeout': 900})
endif
