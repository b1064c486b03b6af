# Apart from the rest, for the unit tests.
shell_core_dep = declare_dependency(
  link_with: static_library('shell_core', 'echo.cpp', 'grammar.cpp', 'script.cpp',
    dependencies: app_common_dep, override_options: app_options),
  dependencies: app_common_dep)
shell_fabric_dep = declare_dependency(
  link_with: static_library('shell_fabric',
    'fabric/agent.cpp', 'fabric/codes.cpp', 'fabric/connection.cpp', 'fabric/counters.cpp',
    'fabric/discovery.cpp', 'fabric/findings.cpp', 'fabric/map.cpp', 'fabric/names.cpp',
    'fabric/trace.cpp', 'fabric/views.cpp',
    dependencies: [app_common_dep, mad_dep], override_options: app_options),
  dependencies: [app_common_dep, mad_dep])

ibpmd_shell = executable('ibpmd-shell',
  'config_commands.cpp', 'fabric_commands.cpp', 'forwarding.cpp', 'forwarding_commands.cpp',
  'ib_commands.cpp', 'main.cpp', 'ping_command.cpp', 'port_commands.cpp', 'query_commands.cpp',
  'runtime_commands.cpp', 'session.cpp', 'silence.cpp', 'terminal.cpp',
  dependencies: [shell_core_dep, shell_fabric_dep], override_options: app_options,
  install: true, install_rpath: app_rpath)
