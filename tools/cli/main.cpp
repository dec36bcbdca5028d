#include "commands.h"

int main(int argc, char** argv) { return fp8check::cli::run_command({argv, argv + argc}); }
