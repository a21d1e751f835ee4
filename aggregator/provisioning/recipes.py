"""The files that tell a party how to run its kit: a note, a systemd unit and a container recipe."""

from fedledger.reporting.rows import one_line
from fedledger.storage.kit import KitRole, KitSettings

_NOTE = """\
This is the fedledger kit of {name} ({role}). With fedledger installed, start it with

    fedledger start {folder}

It makes its own key in private/, and waits for the other parties. The same command resumes it.
{particular}
Keep one copy only, give it to nobody, and back it up once it has started: private/ then holds the
key that owns this party's money. `fedledger status {folder}` shows where the federation stands.

fedledger.service runs it under systemd, and Containerfile in a container; each says how.
"""

_UNIT = """\
# With fedledger installed in the virtual environment /opt/fedledger, as root:
#   useradd --system --create-home --home-dir /var/lib/fedledger fedledger
#   mv {folder} /var/lib/fedledger/ && chown -R fedledger: /var/lib/fedledger/{folder}
#   install -m 644 /var/lib/fedledger/{folder}/fedledger.service /etc/systemd/system/fedledger-{folder}.service
#   systemctl enable --now fedledger-{folder}

[Unit]
Description=fedledger {role} ({folder})
Wants=network-online.target
After=network-online.target

[Service]
User=fedledger
StateDirectory=fedledger
StateDirectoryMode=0700
UMask=0077
ExecStart=/opt/fedledger/bin/fedledger start /var/lib/fedledger/{folder}
Environment=NUMBA_CACHE_DIR=/var/lib/fedledger/kernels TMPDIR=/var/tmp FEDLEDGER_LOG=json
# For FEDLEDGER_PASSWORD or FEDLEDGER_DEVICE, if you set them.
EnvironmentFile=-/etc/fedledger.env
PrivateTmp=yes
ProtectSystem=strict
NoNewPrivileges=yes
Restart=on-failure
RestartSec=60
RestartPreventExitStatus=2

[Install]
WantedBy=multi-user.target
"""

_CONTAINERFILE = """\
# In this folder, with fedledger's wheel in it and any packages of the task in requirements.txt:
#   docker build --file Containerfile --tag fedledger-{folder} .
#   docker run --restart on-failure --user "$(id -u):$(id -g)" --volume "$PWD:/kit"{publish} fedledger-{folder}
# The kit is mounted and never copied, so the image holds no secret and no data.

FROM docker.io/library/python:3.13-slim
COPY fedledger-*.whl requirements.txt /tmp/install/
RUN pip install --no-cache-dir /tmp/install/*.whl --requirement /tmp/install/requirements.txt
ENV HOME=/kit/private USER=fedledger NUMBA_CACHE_DIR=/kit/private/kernels FEDLEDGER_LOG=json
CMD ["fedledger", "start", "/kit"]
"""


def recipes(settings: KitSettings, folder: str) -> dict[str, str]:
    """Each file's text, by its name. `folder` is the kit's name, which holds only letters, digits and hyphens."""
    values = {
        "name": one_line(settings.name),
        "role": settings.role,
        "folder": folder,
        "particular": _particular(settings),
        "publish": f" --publish {settings.port}:{settings.port}" if settings.url else "",
    }
    return {
        "README.txt": _NOTE.format_map(values),
        "fedledger.service": _UNIT.format_map(values),
        "Containerfile": _CONTAINERFILE.format_map(values),
        ".dockerignore": "*\n!fedledger-*.whl\n!requirements.txt\n",
        "requirements.txt": "# The packages that the task needs beside fedledger, one a line.\n",
    }


def _particular(settings: KitSettings) -> str:
    if settings.url:
        return f"The other parties must be able to reach this machine at {settings.url}.\n"
    if settings.role is KitRole.SITE and settings.data:
        return f"It reads this site's data at {one_line(settings.data)}; `data` in kit.toml names another place.\n"
    return "It only dials out.\n"
