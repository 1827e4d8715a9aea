# The wheel's layout: the library, the extension and the program lie side by side in the package.
set_target_properties(steppe_cli PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS steppe _native steppe_cli DESTINATION steppe)
install(PROGRAMS cmake/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME steppe)

install_licences(${SKBUILD_METADATA_DIR}/licenses)
file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${nanobind_licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
