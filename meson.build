project('ibpmd', 'c', 'cpp',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'c_std=gnu11', 'buildtype=release', 'warning_level=2'])

cxx = meson.get_compiler('cpp')
add_project_arguments('-Wshadow', '-DIBPMD_VERSION="@0@"'.format(meson.project_version()),
  language: ['c', 'cpp'])

# A subproject has the main project's build type, which by default does not optimise at all.
tuned_subproject = meson.is_subproject() and get_option('tuned')
if tuned_subproject
  add_project_arguments('-O3', language: ['c', 'cpp'])
endif

# include/ibpmd links to lib/, so an #include reads the same here and after installation.
ibpmd_include = include_directories('include')
fmt_dep = dependency('fmt')
threads_dep = dependency('threads')

subdir('lib/base')
subdir('lib/ib')
subdir('lib/cli')
subdir('lib/mad')
subdir('lib/ipoib')
subdir('lib/sim')
subdir('drivers/net/ib')
subdir('app/sim')
subdir('app/common')
subdir('app/shell')
subdir('app/perf')
subdir('examples')
subdir('test')
