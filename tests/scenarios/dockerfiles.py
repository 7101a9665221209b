"""Dockerfiles for the comparison with BuildKit, with the images, context and downloads that they use."""

import bz2
import gzip
import hashlib
import lzma
import os
import tarfile
from dataclasses import dataclass, field

import zstandard

from tests.images import stock
from tests.images.oci import layer
from tests.images.tars import directory, hard_link, member, symlink, tar, xattrs

OLD_S = 1_100_000_000
_CAPABILITY = bytes.fromhex("01000002 00200000") + bytes(12)


@dataclass(frozen=True)
class Case:
    text: str
    """Without a FROM it starts from `plain`. @URL@ is the server of the downloads."""
    arguments: dict = field(default_factory=dict)
    target: str | None = None
    ignore: str | None = None


def images():
    passwd = b"root:x:0:0::/root:/bin/sh\napp:x:1000:2000::/home/app:/bin/sh\n"
    plain = stock.busybox().plus(
        layer(
            *(directory(name) for name in ("dev", "proc", "sys", "run", "usr", "usr/lib")),
            *(directory("tmp", mode=0o1777), directory("out", mode=0o777), symlink("lib", "usr/lib")),
            *(directory("srv", mode=0o750, uid=5, gid=6), member("srv/kept", b"kept"), symlink("alias", "srv/kept")),
            *(member("etc/passwd", passwd), member("etc/group", b"root:x:0:\napp:x:2000:\nstaff:x:50:app\n")),
        )
    )
    service = plain.plus(
        Env=["PATH=/opt/bin:/bin", "SOURCE=tree", "OLD=old"],
        User="app",
        WorkingDir="/out",
        Entrypoint=["/init"],
        Cmd=["serve"],
        Shell=["/bin/env", "BY=base", "/bin/sh", "-ec"],
        Healthcheck={"Test": ["CMD", "true"], "Interval": 5_000_000_000, "Retries": 2},
        Labels={"kept": "1", "replaced": "1"},
        ExposedPorts={"22/tcp": {}},
        Volumes={"/srv": {}},
        StopSignal="SIGINT",
    )
    triggers = ["ARG WORD=default", "ENV SEEN=$WORD", "COPY a.txt /triggered/", "RUN <<END\necho $SEEN >/seen\nEND"]
    return {"plain": plain, "service": service, "triggering": plain.plus(OnBuild=[*triggers, 'CMD ["own"]'])}


def _archive(name):
    return tar(
        directory(".", mode=0o700),
        directory(name, mode=0o2750, uid=3, gid=4),
        member(f"{name}/file", name.encode(), mode=0o4711, uid=3, gid=4, mtime=OLD_S),
        member(f"{name}/implied/file", pax_headers=xattrs({"security.capability": _CAPABILITY}), uname="app", uid=8),
        member(f"{name}/pipe", type=tarfile.FIFOTYPE),
        hard_link(f"{name}/twin", f"{name}/file"),
        symlink(f"{name}/link", "/nowhere"),
    )


DOWNLOADS = {"dated.txt": b"dated", "deep/plain%20name": b"plain", "": b"index", "u.tgz": gzip.compress(_archive("u"))}


def write_context(folder):
    files = {
        **{name: name.encode() for name in ("a.txt", "b.txt", "!.txt", "with space", "[x]", "$dollar", ".hidden", "é")},
        **{f"tree/{name}": b"t" for name in ("top.md", "top.py", "sub/low.md", "sub/low.py", "sub/deep/last.py")},
        "other/sub/extra.py": b"e",
        "rootfs/srv/new": b"n",
        "run.sh": b"#!/bin/sh\necho ran\n",
        "packed/p.tar": _archive("p"),
        "packed/g": gzip.compress(_archive("g")),
        "packed/b.bz2": bz2.compress(_archive("b")),
        "packed/x.txz": lzma.compress(_archive("x")),
        "packed/z.zst": zstandard.compress(_archive("z")),
        "packed/text.tar": b"no tar",
        "packed/text.gz": gzip.compress(b"no tar"),
        "packed/text.zst": zstandard.compress(b"no tar"),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "tree/empty").mkdir()
    (folder / "tree/twin.py").hardlink_to(folder / "tree/top.py")
    links = {"tree/link": "top.md", "tree/dangling": "/none", "to-file": "a.txt", "to-tree": "/tree", "up": "../b.txt"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    for path in folder.rglob("*"):
        os.lchown(path, 1234, 1234)
        os.utime(path, (OLD_S, OLD_S), follow_symlinks=False)
    for name, mode in {
        "run.sh": 0o4750,
        "b.txt": 0o600,
        "tree": 0o700,
        "tree/sub": 0o2770,
        "rootfs/srv": 0o711,
    }.items():
        (folder / name).chmod(mode)
    return folder


SECRETS = {"token": b"first line\nsecond line\n", "word": b"sesame"}
_ENVIRONMENT = "env | grep -v -e ^OTEL_ -e ^TRACEPARENT= | sort"
"""Without the variables through which BuildKit traces a step."""
_MAKER = """
FROM plain AS maker
COPY tree /made
RUN cd /made && chown -R 7:8 sub && chmod 4755 top.md && ln -s /made/sub /linked && mkfifo pipe
"""

SETTINGS = {
    "only a base": Case("FROM service"),
    "commands as lists": Case('ENTRYPOINT ["a", "b c"]\nCMD ["$d", "\\u00e9"]'),
    "commands for a shell": Case('ENTRYPOINT exec  a "$B"\nSHELL ["/bin/ash", "-xc"]\nCMD [\'not\', \'JSON\']'),
    "ENTRYPOINT drops an inherited CMD": Case("FROM service\nENTRYPOINT new"),
    "ENTRYPOINT keeps its stage's CMD": Case('FROM service\nCMD own\nENTRYPOINT ["new"]'),
    "ENTRYPOINT drops an earlier stage's CMD": Case('FROM plain AS a\nCMD ["a"]\nFROM a\nENTRYPOINT ["b"]'),
    "empty commands": Case("FROM service\nCMD []\nENTRYPOINT []"),
    "a CMD without arguments": Case("FROM service\nCMD"),
    "a health check with every option": Case(
        "HEALTHCHECK --interval=1m30.5s --timeout=1500us --start-period=2h --start-interval=.5s --retries=7 \\\n"
        "  CMD test -e $FILE || exit 1"
    ),
    "a health check replaces the base's": Case('FROM service\nhealthcheck --timeout=0 cmd ["check", "-q"]'),
    "no health check": Case("FROM service\nHEALTHCHECK NONE"),
    "labels, ports, volumes and the signal": Case(
        """FROM service
        ARG PORTS="81 82/UDP" SIGNAL=rtmin+3
        MAINTAINER Some One <one@example.test>
        LABEL replaced=2 "a b"="c $OLD" empty=
        LABEL legacy two  words
        EXPOSE 80 $PORTS 9000-9002/sctp 8080:90
        VOLUME /one /$OLD
        VOLUME ["/with space"]
        STOPSIGNAL $SIGNAL"""
    ),
    "triggers are recorded": Case(
        "ONBUILD  COPY --chown=1 $A .\nonbuild RUN <<END\nONBUILD RUN within\nEND\nONBUILD ENV A=b"
    ),
    "substitutions": Case(
        r"""FROM service
        ENV OLD=new COPY=$OLD F=/a/b.tar.gz EMPTY=
        ENV A=${UNSET:-x} B=${OLD:+y} C=${EMPTY-z} D=${F##*/} E=${F%.*} G=${F//a/_} H='$F' I=\$F J="\"$F\"" K=a\ b
        ENV LEGACY a  "b" $OLD"""
    ),
    "platforms": Case(
        """FROM --platform=$BUILDPLATFORM plain AS a
        FROM --platform=linux/x86_64 a AS b
        FROM --platform=amd64 b AS Last
        ARG TARGETPLATFORM TARGETOS TARGETARCH TARGETVARIANT BUILDARCH TARGETSTAGE
        ENV ALL=$TARGETPLATFORM,$TARGETOS,$TARGETARCH,${TARGETVARIANT-unset},$BUILDARCH,$TARGETSTAGE,$BUILDOS"""
    ),
    "a target, and stages that nothing needs": Case(
        """FROM --platform=linux/arm64 absent AS unused
        COPY missing /
        FROM plain AS wanted
        ENV STAGE=wanted
        FROM wanted
        RUN false""",
        target="WANTED",
    ),
    "another escape character": Case("# escape=`\nFROM plain\nENV A=c:\\d `\n  # a comment\n\n  B=`$A"),
}

RUNS = {
    "a step's surroundings": Case(
        f"RUN ({_ENVIRONMENT}; id; umask; pwd; cat; yes | head -1; grep SigIgn /proc/self/status) >/out/a"
    ),
    "users": Case(
        f"""USER app
        RUN (id; {_ENVIRONMENT}) >/out/name && echo to the log >/dev/stderr
        USER 7
        RUN (id; echo $HOME) >/out/number
        USER app:staff
        RUN id >/out/group"""
    ),
    "the base's shell, user and folder": Case(f'FROM service\nRUN {_ENVIRONMENT} >a\nRUN ["touch", "$OLD"]'),
    "arguments": Case(
        f"""ARG OUTER=outer BASE=service HIDDEN=hidden
        ARG DERIVED=$OUTER-2
        FROM $BASE AS a
        ARG DERIVED GIVEN=unused UNSET OLD=argument FIRST=1 SECOND=$FIRST
        ENV GIVEN=$GIVEN! LATER=variable
        ARG LATER=argument
        RUN {_ENVIRONMENT} >a
        FROM a
        RUN {_ENVIRONMENT} >b""",
        {"GIVEN": '$a "b" \\', "OUTER": "given"},
    ),
    "proxies": Case(
        f"ENV KEPT=$HTTP_PROXY no_proxy=own\nRUN {_ENVIRONMENT} >/out/a",
        {"HTTP_PROXY": "http://proxy.test:1", "no_proxy": "a.test"},
    ),
    "heredocs": Case(
        "RUN <<-END\n\tcd /out\n\techo $HOME >script\n\tEND\n"
        "RUN cat <<A >/out/a && cat <<'B' >/out/b\n$HOME\nA\n$HOME\nB\n"
        'USER app\nRUN <<END\n#!/bin/awk -f\nBEGIN { print "by awk" >"/out/awk" }\nEND'
    ),
    "processes end with their step, and /run stays": Case(
        """RUN mkdir /run/lock && { sleep 1000 & } && until killall sleep; do :; done && { sleep 1000 & }
        COPY a.txt /run/
        RUN ! pidof sleep && ls /run >/out/a && \\
            find / -path /proc -prune -o -name a.txt -print -o -name '*.pyc' -print >/out/b"""
    ),
    "networks and security": Case(
        """RUN --network=none (grep -c : /proc/net/dev; ip -o -4 address) | grep -o -e eth0 -e 127.0.0.1/8 >/out/none
        RUN --network=host --security=sandbox touch /out/host
        RUN --network=default --security=insecure touch /out/insecure"""
    ),
    "folders": Case(
        "WORKDIR /lib/a\nUSER app\nWORKDIR ../b/c\nUSER 7\nWORKDIR /srv/new/\nUSER 7:staff\nWORKDIR $UNSET/with space/"
    ),
    "the base's triggers": Case('FROM triggering\nRUN cp /seen /after\nENTRYPOINT ["e"]', {"WORD": "given"}),
    "a stage's triggers run once": Case(
        "FROM plain AS a\nONBUILD RUN echo x >>/out/count\nONBUILD COPY --from=service /srv /copied\n"
        "FROM a AS b\nFROM b"
    ),
    "triggers switched off": Case("FROM triggering", {"BUILDKIT_DISABLE_ONBUILD": "1"}),
    "from scratch": Case(
        'FROM scratch\nCOPY --from=plain /bin/busybox /sh\nRUN ["/sh", "-c", "echo $HOME $PATH $PWD >/a"]'
    ),
}

_LISTING = "find . -mindepth 1 | sort | xargs stat -c '%n %a %u:%g'"
MOUNTS = {
    "the context": Case(
        f"WORKDIR /new/place\nRUN --mount=target=. --mount=src=/to-tree,dst=/x/y cd /x/y && {_LISTING} >/out/a && "
        "cd /new/place && ls -A >/out/b && ! touch a",
        ignore="packed\n*/*.md",
    ),
    "files, one over the image's": Case(
        "ARG NAME=a.txt\nRUN --mount=type=bind,source=$NAME,target=/srv/kept --mount=source=run.sh,target=tool "
        "(cat /srv/kept; /tool) >/out/a"
    ),
    "writes to a bind are dropped": Case(
        """RUN --mount=source=tree,target=/t,rw cd /t && echo x >>top.md && mv sub moved && \\
            cat top.md moved/low.md >/out/a
        RUN --mount=source=tree,target=/t,readwrite=true ls /t >/out/b"""
    ),
    "a stage and an image": Case(
        f"{_MAKER}FROM plain\nRUN --mount=from=maker,source=/linked,target=/m --mount=from=service,target=/s "
        f"cd /m && {_LISTING} >/out/a && cp /s/srv/kept /out"
    ),
    "a cache, across steps and stages": Case(
        """FROM plain AS first
        RUN --mount=type=cache,target=/srv,id=one,sharing=locked ls -A /srv >/out/empty && echo 1 >/srv/a
        FROM first
        RUN --mount=type=cache,target=/var/c,id=one,ro --mount=type=cache,target=/var/d \\
            cat /var/c/a >/out/a && ! touch /var/c/b && ls /var/d >/out/d && touch /var/kept"""
    ),
    "a cache's owner and start": Case(
        f"""{_MAKER}FROM plain
        USER app
        RUN --mount=type=cache,target=/c,uid=1000,gid=3,mode=0700 \\
            --mount=type=cache,target=/d,from=maker,source=/made \\
            touch /c/a && stat -c '%a %u:%g' /c /d >/out/a && ls /d >/out/b"""
    ),
    "tmpfs": Case(
        "RUN --mount=type=tmpfs,target=/srv --mount=type=tmpfs,target=/a/b,size=1m touch /srv/x /a/b/x && "
        "(ls /srv; stat -c %a /srv /a/b; stat -fc '%T %b' /a/b) >/out/a"
    ),
    "secrets as files": Case(
        "RUN --mount=type=secret,id=token --mount=type=secret,id=absent --mount=type=ssh "
        "--mount=type=secret,target=/k/word,uid=7,gid=8,mode=0440,required "
        "(md5sum /run/secrets/* /k/*; stat -c '%n %a %u:%g' /run/secrets/* /k/*) >/out/a"
    ),
    "secrets as variables": Case(
        "RUN --mount=type=secret,id=word,env=WORD --mount=type=secret,id=absent,env=NONE "
        "--mount=type=secret,source=token,env=TOKEN,target=/t "
        "(echo $WORD $TOKEN ${NONE-unset} | md5sum; wc /t; ls /run) >/out/a"
    ),
}

COPIES = {
    "the whole context": Case("COPY . /all"),
    "files to folders and names": Case(
        "WORKDIR /w\nCOPY a.txt b.txt run.sh new/deep/\nCOPY a.txt /srv\nCOPY b.txt /alias\nCOPY to-file up to-tree ."
    ),
    "folders merge": Case("COPY rootfs /\nCOPY tree other /lib/merged/../\nCOPY tree/sub /made/anew"),
    "odd names": Case('COPY ["with space", "[[]x]", "\\\\$dollar", "é", "../.hidden", "/to here/"]'),
    "wildcards": Case(
        "COPY [^a].txt ?.t[w-y]t */s*/*.py none* /a/\nCOPY [!a].txt /b/\nCOPY none* /c/\nCOPY *.txt /last"
    ),
    "the base's variables": Case(
        "FROM service\nCOPY $SOURCE/sub <<A <<-'B' ./\nPATH=/first:$PATH \"$OLD\" \\$OLD\nA\n\t$PATH\n\tB\n"
        "COPY --chmod=700 --chown=app <<END /named\nEND"
    ),
    "owners": Case(
        "COPY --chown=app tree /a/b\nCOPY --chown=1000 a.txt /c/\nCOPY --chown=7:staff run.sh /d/\n"
        "COPY --chown=absent:50 a.txt /e"
    ),
    "octal modes": Case("ARG MODE=0640\nCOPY --chmod=$MODE tree /a/b\nCOPY --chmod=4755 a.txt /c/d"),
    "symbolic modes": Case(
        "COPY --chmod=+x b.txt /a/\nCOPY --chmod=u=rwX,go=rX tree run.sh /b/\nCOPY --chmod=g=u,o+t,u-w+s,a+t tree /c/"
    ),
    "parents": Case(
        "COPY --parents tree/sub/low.py a.txt */sub/*.py /a/\n"
        "COPY --parents --chown=7 tree/./**/*.md rootfs/./srv/new /\n"
        "COPY --parents ./tree/sub none* /b"
    ),
    "exclusions": Case(
        "COPY --exclude=*.md --exclude=sub/deep tree /a\nCOPY --exclude=**/*.py --exclude=!**/last.py tree /b\n"
        "ADD --exclude=**.md --exclude=/top.py --exclude=a.* tree *.txt /c/"
    ),
    "ignored files": Case(
        "COPY . /a\nCOPY *.txt tree /b/",
        ignore="# a comment\n/b.txt\ntree\n!tree/sub/*.py\n**/extra.*\npacked/\nto-*\nup",
    ),
    "links to a new layer": Case(
        "COPY --link --chown=7:8 a.txt /srv/new/\nCOPY --link tree /lib\nCOPY --link=false a.txt /tmp\n"
        "ADD --link packed/g /out/"
    ),
    "from stages": Case(
        f"{_MAKER}FROM plain\nCOPY --from=0 /made /a\nCOPY --from=MAKER --chown=9 linked /made/link /made/no* /b/"
    ),
    "from a stage, with filters": Case(
        f"{_MAKER}FROM plain\nCOPY --from=maker --parents --exclude=**/deep /made/sub /made/./*.md /a/\n"
        "COPY --from=maker --exclude=*.py /mad[e] /b/"
    ),
}

_CHECKSUM = hashlib.sha256(DOWNLOADS["dated.txt"]).hexdigest()
ADDS = {
    "tars of every kind": Case("ADD packed/* /a/\nCOPY packed/p.tar /b/"),
    "a tar's owner and mode": Case("ADD --chown=app:staff --chmod=700 packed/g /a/b\nADD packed/g packed/g /srv/"),
    "tars that stay packed": Case("ADD --unpack=false packed/z.zst /a/\nADD packed /b"),
    "downloads": Case("ADD @URL@/dated.txt?a=b @URL@/deep/plain%20name @URL@/ @URL@/u.tgz packed/p.tar /a/"),
    "a download with flags": Case(
        f"ARG SUM=sha256:{_CHECKSUM}\nADD --checksum=$SUM --chown=7 --chmod=755 --keep-git-dir "
        "@URL@/to/dated.txt /a/named\n"
        "ADD --unpack @URL@/u.tgz /b"
    ),
}

GROUPS = {"settings": SETTINGS, "runs": RUNS, "mounts": MOUNTS, "copies": COPIES, "adds": ADDS}

MISTAKES = {
    "COPY absent /": "'absent' is not in",
    "COPY --parents tree/absent /": "'tree/absent' is not in",
    "COPY --from=service /absent /": "nothing to copy",
    "COPY --from=later /a /\nFROM plain AS later\nCOPY --from=0 /bin /": "must come before",
    "COPY @URL@/dated.txt /": "use ADD",
    "COPY --chmod=999 a.txt /": "--chmod takes",
    "ADD @URL@/absent /": "answered 404",
    f"ADD --checksum=sha256:{'0' * 64} @URL@/dated.txt /": f"has the checksum sha256:{_CHECKSUM}",
    "RUN --mount=type=secret,id=absent,required true": "pass it with --secret",
    "RUN --mount=type=ssh,required true": "ssh is not supported",
    "RUN --mount=source=absent,target=/a true": "'absent' is not in",
    "RUN --device=vendor.test/gpu=all,required true": "--device is not supported",
    'RUN ["absent"]': "cannot start 'absent'",
    "USER absent\nRUN true": "'absent' does not exist",
    "USER app\nRUN touch /srv/a": "ran as the user 'app'; if it needs root, put USER root before it",
    'ENV A="${UNSET:?say why}"': "say why",
    "HEALTHCHECK --interval=5 CMD true": "such as 30s",
    "EXPOSE 80/http": "EXPOSE takes",
    "STOPSIGNAL SIGNONE": "is no signal",
    "ONBUILD FROM plain": "cannot follow ONBUILD",
    "SHELL /bin/sh -c": "JSON",
}
"""Both builders refuse these. We do so with those words."""
