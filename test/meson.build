wanted = get_option('tests').disable_auto_if(meson.is_subproject())
gtest_dep = dependency('gtest', required: wanted)
gtest_main_dep = dependency('gtest_main', required: wanted)
benchmark_dep = dependency('benchmark', required: wanted)
if not (gtest_main_dep.found() and benchmark_dep.found())
  subdir_done()
endif

test_include = include_directories('.')
# Tests are not what is measured, and they build in half the time unoptimised.
test_options = ['optimization=0']
test_env = environment({
  'IBPMD_BUILD_DIR': meson.project_build_root(),
  # Public captures and topologies. Tests that read them skip when the folder is absent.
  'IBPMD_TEST_DATA': meson.project_source_root() / '..' / 'shared' / 'data',
})

test_dpdk_dep = dependency('libdpdk', include_type: 'system')

subdir('support')
subdir('base')
subdir('ib')
subdir('mad')
subdir('ipoib')
subdir('sim')
subdir('driver')
subdir('ethdev')
subdir('recovery')
subdir('guest')
subdir('app')
subdir('bench')
subdir('e2e')
