//! The system calls that would get round the namespaces.

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

/// For each call, the cases in which it is refused. With none, it always is.
type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// It has this number on every architecture, and libc does not name it on all.
const SYS_FCHMODAT2: i64 = 452;
const SOCKET_TYPE_MASK: u64 = 0xf;

/// The filters, in the form that the kernel takes.
pub(super) fn filters() -> io::Result<&'static [Vec<u8>]> {
    static FILTERS: LazyLock<Result<[Vec<u8>; 2], String>> = LazyLock::new(|| {
        let both = || {
            Ok([
                compile(forbidden()?, libc::EPERM)?,
                compile(absent(), libc::ENOSYS)?,
            ])
        };
        both().map_err(|error: BackendError| {
            format!("there is no seccomp filter for this machine: {error}")
        })
    });
    match &*FILTERS {
        Ok(filters) => Ok(filters),
        Err(problem) => Err(io::Error::other(problem.clone())),
    }
}

/// Calls that seem not to exist, so that programs fall back on older ones.
fn absent() -> Rules {
    always(&[
        // A filter cannot read the flags of these.
        libc::SYS_clone3,
        libc::SYS_openat2,
        libc::SYS_io_uring_setup,
        libc::SYS_io_uring_enter,
        libc::SYS_io_uring_register,
        // These hold memory that no process is charged for.
        libc::SYS_memfd_create,
        libc::SYS_shmget,
        libc::SYS_msgget,
    ])
}

fn forbidden() -> Result<Rules, BackendError> {
    let mut rules = always(&[
        // The user's keyrings and the kernel's log are in no namespace.
        libc::SYS_add_key,
        libc::SYS_keyctl,
        libc::SYS_request_key,
        libc::SYS_syslog,
        // The sandbox's first process reports the exit code, and must stay as it is.
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_pidfd_getfd,
        // Ordinary programs do without these, and many of the kernel's bugs have been in them.
        libc::SYS_bpf,
        libc::SYS_perf_event_open,
        libc::SYS_userfaultfd,
        libc::SYS_open_by_handle_at,
        libc::SYS_setns,
    ]);

    // A new user namespace would give it capabilities again.
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        rules.insert(call, vec![has_bits(0, libc::CLONE_NEWUSER as u64)?]);
    }

    // These families stay inside the network namespace. A Unix socket is reached by its path, and a vsock by its number.
    let confined = [libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let is_other = confined.map(|family| condition(0, SeccompCmpOp::Ne, family as u64));
    let is_other = is_other.into_iter().collect::<Result<_, _>>()?;
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(is_other)?]);

    // One of a pair of datagram sockets can still send to a path. A raw Unix socket is a datagram socket.
    let mut pairs = vec![SeccompRule::new(vec![condition(
        0,
        SeccompCmpOp::Ne,
        libc::AF_UNIX as u64,
    )?])?];
    for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
        let is_kind = condition(1, SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK), kind as u64)?;
        pairs.push(SeccompRule::new(vec![is_kind])?);
    }
    rules.insert(libc::SYS_socketpair, pairs);

    // A set-user-id program that is left in the folder would lend our user's rights to any other user.
    let mode_arguments = [
        (libc::SYS_fchmod, 1),
        (libc::SYS_fchmodat, 2),
        (SYS_FCHMODAT2, 2),
        (libc::SYS_mknodat, 2),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, 1),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, 1),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, 1),
    ];
    for (call, mode) in mode_arguments {
        rules.insert(call, vec![has_bits(mode, libc::S_ISUID.into())?]);
    }
    let open_arguments = [
        (libc::SYS_openat, 2, 3),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, 1, 2),
    ];
    for (call, flags, mode) in open_arguments {
        // The mode is left over from some other call unless a file is being made.
        let mut cases = Vec::new();
        for makes_file in [libc::O_CREAT, libc::O_TMPFILE] {
            let both = vec![
                bits(flags, makes_file as u64)?,
                bits(mode, libc::S_ISUID.into())?,
            ];
            cases.push(SeccompRule::new(both)?);
        }
        rules.insert(call, cases);
    }
    Ok(rules)
}

fn always(calls: &[i64]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

/// The kernel ignores the upper half of these arguments, so the filter must too.
fn condition(
    argument: u8,
    test: SeccompCmpOp,
    value: u64,
) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)
}

fn bits(argument: u8, bits: u64) -> Result<SeccompCondition, BackendError> {
    condition(argument, SeccompCmpOp::MaskedEq(bits), bits)
}

fn has_bits(argument: u8, wanted: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![bits(argument, wanted)?])
}

fn compile(rules: Rules, errno: i32) -> Result<Vec<u8>, BackendError> {
    let refuse = SeccompAction::Errno(errno.cast_unsigned());
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into()?,
    )?;
    let mut bytes = Vec::new();
    for instruction in refuse_x32()
        .into_iter()
        .chain(BpfProgram::try_from(filter)?)
    {
        bytes.extend(instruction.code.to_ne_bytes());
        bytes.extend([instruction.jt, instruction.jf]);
        bytes.extend(instruction.k.to_ne_bytes());
    }
    Ok(bytes)
}

/// seccompiler kills a call of another architecture. But x32 passes for x86-64, with other numbers for the same calls.
fn refuse_x32() -> [sock_filter; 3] {
    const X32_BIT: u32 = 0x4000_0000;
    let instruction = |code: u32, skip_if_false, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, X32_BIT),
        instruction(
            libc::BPF_RET | libc::BPF_K,
            0,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
        ),
    ]
}
