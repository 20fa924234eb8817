#!/usr/bin/env bash
# Installs the checkout in ~/swarm into ~/swarm-env, at the versions in constraints.txt. The cluster files run it on
# every node. Arguments are further requirements, and EXTRAS names swarm's extras.
set -euo pipefail

# Ray needs the same Python on all nodes, down to the patch release, so uv fetches one unless PYTHON names another.
PYTHON_VERSION=3.11.13
UV_VERSION=0.8.22
environment=~/swarm-env

if [ ! -x "$environment/bin/python" ]; then
    if [ -n "${PYTHON:-}" ]; then
        "$PYTHON" -m venv "$environment"
    else
        python3 -m pip install --quiet --upgrade --target ~/swarm-uv "uv==$UV_VERSION"
        ~/swarm-uv/bin/uv venv --quiet --seed --python "$PYTHON_VERSION" "$environment"
    fi
fi

cd ~/swarm
rm -rf build  # left by the last installation
"$environment/bin/python" -m pip install --quiet --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" "$@"

# Ray runs its commands in an interactive login shell, and jobs inherit the PATH that it was started with.
line='export PATH="$HOME/swarm-env/bin:$PATH"'
for file in ~/.profile ~/.bashrc; do
    grep -qsxF "$line" "$file" || printf '\n%s\n' "$line" >> "$file"
done
