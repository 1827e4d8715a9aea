#pragma once

#include "steppe/terminal.h"
