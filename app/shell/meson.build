# Apart from the rest, for the unit tests.
shell_core_dep = declare_dependency(
  link_with: static_library('shell_core', 'echo.cpp', 'grammar.cpp', 'script.cpp',
    dependencies: app_common_dep, override_options: app_options),
  dependencies: app_common_dep)

ibpmd_shell = executable('ibpmd-shell',
  'fabric_commands.cpp', 'forwarding.cpp', 'forwarding_commands.cpp', 'ib_commands.cpp',
  'main.cpp', 'ping_command.cpp', 'port_commands.cpp', 'runtime_commands.cpp', 'session.cpp', 'silence.cpp',
  'terminal.cpp',
  dependencies: [shell_core_dep, mad_dep], override_options: app_options,
  install: true, install_rpath: app_rpath)
