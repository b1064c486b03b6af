# What the programs share to read command lines and files. It is not installed.
cli_needs = [ib_dep, fmt_dep, dependency('icu-uc')]
cli_dep = declare_dependency(
  link_with: static_library('ibpmd-cli', 'files.cpp', 'numbers.cpp', 'options.cpp', 'words.cpp',
    dependencies: cli_needs, override_options: ['unity=on']),
  dependencies: cli_needs)
