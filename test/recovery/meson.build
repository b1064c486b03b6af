test('recovery_policy', executable('recovery_policy_test', 'policy_test.cpp',
    meson.project_source_root() / 'drivers/net/ib/control/recovery.cpp',
    include_directories: driver_include, dependencies: [base_dep, fmt_dep, gtest_main_dep],
    override_options: test_options),
  protocol: 'gtest', suite: 'unit')

rig_deps = [driver_test_support_dep, net_ib_dep, sim_control_dep]
rig_dep = declare_dependency(dependencies: rig_deps,
  link_with: static_library('recovery_rig', 'rig.cpp', 'traffic.cpp',
    dependencies: rig_deps, override_options: test_options))

# ThreadSanitizer must have the allocator to itself.
unwinding_sources = (get_option('b_sanitize') == 'thread' ? []
  : ['allocation_faults.cpp', 'unwind_test.cpp'])
recovery_test = executable('recovery_test', 'chain_test.cpp', 'fault_test.cpp', 'main.cpp',
  'wedge_test.cpp', '../ethdev/thread_sanitizer.cpp', unwinding_sources,
  dependencies: [rig_dep, cxx.find_library('dl', required: false)],
  override_options: test_options + ['unity=on', 'unity_size=9'])
# In parts, since these mostly wait, and so can run side by side.
foreach name, args : {
  'recovery': ['--gtest_filter=-*Unwinding*:*OutOfMemory*'],
  'recovery_unwinding': ['--gtest_filter=*Unwinding*:*OutOfMemory*'],
  'recovery_mlx4': ['--hca=mlx4', '--gtest_filter=Either/*verbs_service*'],
}
  test(name, recovery_test, args: args, suite: name == 'recovery' ? ['threaded'] : [],
    protocol: 'gtest', env: test_env, depends: test_needs, timeout: 900)
endforeach

queue_rules_test = executable('queue_rules_test', 'delivery_test.cpp', 'main.cpp', 'pool_test.cpp',
  'soak_test.cpp', '../ethdev/thread_sanitizer.cpp',
  dependencies: rig_dep, override_options: test_options + ['unity=on', 'unity_size=9'])
foreach name, filter : {'queue_rules': '-*Soak*', 'soak': '*Soak*'}
  test(name, queue_rules_test, args: '--gtest_filter=' + filter, suite: 'threaded',
    protocol: 'gtest', env: test_env, depends: test_needs, timeout: 900)
endforeach

test('recovery_after_cleanup', executable('after_cleanup_test', 'after_cleanup_test.cpp',
    dependencies: rig_dep, override_options: test_options),
  protocol: 'gtest', env: test_env, depends: test_needs, timeout: 120)

benchmark('recovery', executable('recovery_bench', 'bench.cpp',
    dependencies: [rig_dep, benchmark_dep], override_options: test_options),
  env: test_env, depends: test_needs, timeout: 600)
