# Scripts that tests/batch/test_differential.py runs on a real Slurm and on jobmesh, each in a directory of its own.
# A case starts at `### name`. Its `#=` lines must appear in what it prints or leaves in files.

# Submits and waits, prints the status, and takes the job's id out of the names of files.
run() {
    id=$(sbatch --parsable --wait "$@")
    echo "status $?"
    for file in *-"$id"[._-]*; do [ ! -e "$file" ] || mv "$file" "${file//-$id/-ID}"; done
}
refused() { if sbatch --hold "$@" >/dev/null; then echo "accepted $*"; else echo "refused $*"; fi; }
script() { { echo '#!/bin/bash'; cat; } > job.sh; }
# Holds a job, and prints fields of it as squeue has them.
held() { local id; id=$(sbatch --parsable --hold "${@:2}" --wrap true); squeue -h -j "$id" -o "$1"; scancel "$id"; }
until_state() { until squeue -h -t all -j "$1" -o %T | grep -qx "$2"; do sleep 0.5; done; echo "$2"; }
until_file() { until [ -e "$1" ]; do sleep 0.05; done; }
export VARIABLES='env | grep -E "^(SLURM_(ARRAY_TASK|CPUS|GPUS|MEM|N|GTIDS|LOCALID|PROCID|TASKS|JOB_(NAME|NUM|NODE|CPUS|USER|UID|GID|PART|ACC))|SLURMD_|ENVIRONMENT)" | grep -v -e ALIASES -e PACK_GROUP | sort'

### default output, name and variables
#= slurm-ID.out: 
#= SLURM_JOB_NAME=job.sh
script <<'END'
eval "$VARIABLES"; echo error >&2; cat
[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && [ "$SLURM_JOB_ID" = "$SLURM_JOBID" ] && echo "${SLURM_CPUS_PER_TASK-unset}"
END
run job.sh

### what sbatch prints
#= Submitted batch job N
sbatch -o /dev/null --wrap true | sed 's/[0-9]\+$/N/'
sbatch -Q -o /dev/null --wrap true

### script on stdin
#= named sbatch
printf '#!/bin/sh\necho named $(squeue -h -j $SLURM_JOB_ID -o %%j)\n' | run

### wrap is sh
#= wrap dash
run --wrap 'echo $SLURM_JOB_NAME $(basename $(readlink /proc/$$/exe))'

### arguments, and the copy made at submission
#= <a b><-n><>
script <<< 'printf "<%s>" "$@"'
id=$(sbatch --parsable --hold -o out job.sh 'a b' -n '')
script <<< 'echo edited'
scontrol release "$id"; until_state "$id" COMPLETED

### interpreter flags
#= status 1
printf '#!/bin/bash -e\necho before\nfalse\necho after\n' > job.sh
run job.sh

### another interpreter
#= 42
printf '#! /usr/bin/env perl\n#SBATCH -o out\nprint 6 * 7' > job.sh
run job.sh

### exit statuses
#= status 7
#= status 1
run --wrap 'exit 7' & wait; run -o killed --wrap 'kill -TERM $$'

### directives that are comments, or too late
#= named first
script <<'END'

#SBATCH -J first
 #SBATCH -J indented
##SBATCH -J doubled
# SBATCH -J spaced
#sbatch -J lower
   # a comment
#SBATCH -o out
set -e
#SBATCH -J late
echo named $SLURM_JOB_NAME
END
run job.sh

### words of directives
#= <a "b" $HOME~c#d>
#= run: 
script <<'END'
#SBATCH	--job-name="a \"b\" "'$HOME'~c\#d   # a comment
#SBATCH -o run#2
#SBATCH --cpus-per-t 2 -n1 --time 5 -t6
#SBATCH --mem
#SBATCH 30
echo "<$SLURM_JOB_NAME>"; eval "$VARIABLES"
END
run job.sh

### precedence
#= line from-variable 3
script <<'END'
#SBATCH -J script -A script -c 3 -o out
echo $SLURM_JOB_NAME $SLURM_JOB_ACCOUNT $SLURM_CPUS_PER_TASK
END
SBATCH_JOB_NAME=variable SBATCH_ACCOUNT=from-variable SBATCH_CPUS_PER_TASK=2 run -J line job.sh

### bad scripts
#= refused no-interpreter
echo true > no-interpreter; : > empty
for line in '--time = 5' '-J "open' '--no-such-option' '--me=1'; do
    script <<< "#SBATCH $line"; refused job.sh
done
refused no-interpreter; refused empty; refused missing; refused --wrap true empty

### bad values
#= refused --array=5-1
for option in --time=1.5 --mem=1.5G --array=5-1 -c0 '--mem=1 --mem-per-cpu=1' '-d afterok:'; do
    refused $option --wrap true
done

### times
#= 3:00
#= UNLIMITED
for time in 2:30 0-2:30 1-2 100:0:0 1-0:0:1 0 UNLIMITED infinite; do
    sbatch -Q --hold -J "time $time" -A times -t $time --wrap true
done
squeue -h -A times -o '%j %l' | sort; scancel -A times

### sizes
#= 1gb 1G
for size in 1gb 500MB 1025k 20; do sbatch -Q --hold -J "size $size" -A sizes --mem $size --wrap true; done
squeue -h -A sizes -o '%j %m' | sort; scancel -A sizes

### resource variables
#= SLURM_NTASKS=2
run -o a -N 1-3 --tasks-per-node 2 -c 2 --mem-per-cpu 100 -p short --wrap "$VARIABLES"

### gpus
#= SLURM_GPUS_ON_NODE=2
run -o out -n 2 --gpus-per-task 1 --wrap "$VARIABLES"'; echo $CUDA_VISIBLE_DEVICES | tr , "\n" | sort'

### exclusive
#= SLURM_CPUS_ON_NODE=4
run -o out --exclusive --wrap "$VARIABLES"

### array with steps
#= slurm-ID_22.out: 
#= SLURM_ARRAY_TASK_STEP=6
run --array 2,10-23:6,16 --wrap "$VARIABLES"

### array tasks have ids of their own, and the highest status counts
#= status 3
#= 4 ids, 1 array
run -a 0-3 -o 'id.%j' --wrap 'echo $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID; [ -e id.$SLURM_JOB_ID ] && exit $SLURM_ARRAY_TASK_ID'
echo "$(cut -d' ' -f1 id.* | sort -u | wc -l) ids, $(cut -d' ' -f2 id.* | sort -u | wc -l) array"; rm id.*

### array throttle
#= status 0
run -a 1-3%1 -o '%3a' --wrap 'mkdir alone && sleep 0.2 && rmdir alone && echo alone'

### file patterns
#= -ID-ID-ID-4294967294_n_
#= _localhost_batch_0_000_%_n_%q
run -J n -o 'p-%j-%A-%J-%a_%x_%u_%N_%s_%n_%3t_%%_%3x_%q' -e 'back\_%j' --wrap 'echo out; echo error >&2'

### padded job id
#= padded
run -o 'pad%7j' --wrap true; mv "pad$(printf %07d "$id")" padded

### input, append and truncate
#= kept: old
echo old | tee kept > emptied; echo fed > in
run -i in -o kept --open-mode=append --wrap cat; run -o emptied -e none --wrap 'echo new; echo lost >&2'

### chdir and umask
#= sub/out: sub
#= 0027
mkdir sub; umask 027
run -D sub -o out --wrap 'basename "$PWD"; [ "$SLURM_SUBMIT_DIR/sub" = "$PWD" ] && umask; stat -c %a out'

### export
#= ALL,B=2: 1 2 3
#= A,B=2: 1 2 -
#= NONE: - - -
export A=1 B=mine C=3
[ $(id -u) = 0 ] && login='$HOME $USER'  # Only a slurmd that is root can log in to find these.
for list in ALL,B=2 A,B=2 NONE; do
    run --export $list -o out.$list --wrap 'echo ${A--} ${B--} ${C--} '"$login"' $SLURM_JOB_NAME' &
done
wait

### afterok, afternotok and afterany
#= afternotok: 
bad=$(sbatch --parsable --hold -o first -a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))')
never=$(sbatch --parsable -d afterok:$bad --kill-on-invalid-dep=yes -o afterok --wrap true)
one=$(sbatch --parsable -d afterok:${bad}_1 -o one-task --wrap true)
mended=$(sbatch --parsable -d afternotok:$bad -o afternotok --wrap true)
# Slurm may give another reason until its scheduler has looked at the job.
until squeue -h -j $mended -o '%T %r' | grep -x 'PENDING Dependency'; do sleep 0.5; done
scontrol release $bad
run -d afterany:$bad:$mended,$one -o afterany --wrap 'ls afternotok one-task'
until_state $never CANCELLED

### any one of two dependencies, and after
#= status 0
stuck=$(sbatch --parsable --hold --wrap true)
going=$(sbatch --parsable -o /dev/null --wrap 'until [ -e out ]; do sleep 0.1; done')
run -d "afterok:$stuck?after:$going" -o out --wrap 'echo ran'; scancel $stuck

### aftercorr
#= second.2: 2
first=$(sbatch --parsable -a 1-2 -o first.%a --wrap 'sleep 0.3; echo $SLURM_ARRAY_TASK_ID')
run -a 1-2 -d aftercorr:$first -o second.%a --wrap 'cat first.$SLURM_ARRAY_TASK_ID'

### aftercorr with no counterpart
#= all: 2
first=$(sbatch --parsable -a 1-2 -o first.%a --wrap 'sleep 0.$((SLURM_ARRAY_TASK_ID * 4)); echo $SLURM_ARRAY_TASK_ID')
run -d aftercorr:$first -o all --wrap 'cat first.2'

### export file
#= out: A=1 2
printf 'A=1 2\0B=x,y\0' > variables; export C=3
run --export-file variables -o out --wrap 'env | grep "^[ABC]=" | sort'
run --export-file 7 --export A=5 -o both --wrap 'env | grep "^[AB]=" | sort' 7< variables; rm variables

### singleton
#= second: done
sbatch -Q -J lonely -o first --wrap 'sleep 1; echo done'
run -J lonely -d singleton -o second --wrap 'cat first'

### test-only
#= status 0
sbatch --test-only --wrap 'touch ran'; echo "status $?"
sbatch --test-only -c 99 --wrap 'touch ran' || echo refused

### squeue
#= PD JobHeldUser
held '%.8j|%5T|%t %r|%R|%P|%u|%D %C %M %K' -J a-long-name -c 2 -p short
held '%K' -a 1-5%2
squeue -n no-such-name -t PD,R,CG,CD,F,CA,TO,OOM,NF,PR,S,timeout,OUT_OF_MEMORY,NODE_FAIL
squeue -h -t BOGUS >/dev/null || echo refused
squeue -j 9999999; echo "status $?"

### sorting, and scontrol
#= StdOut=HERE/b.log
for name in b c a; do id=$(sbatch --parsable --hold -A sorted -J $name -o %x.log --begin 01/20/40 --wrap true); done
SQUEUE_FORMAT=%j squeue -h -A sorted -S -j; squeue --start -A sorted | head -1
scontrol -d show job $(squeue -h -A sorted -n b -o %i) | grep Std | sed "s|$PWD|HERE|"; scancel -A sorted
scontrol -o show node localhost | grep -o 'CPUTot=[0-9]*'; scontrol show partition short | grep -o ' Nodes=.*'

### states
#= FAILED
#= CANCELLED
failed=$(sbatch --parsable -o /dev/null --wrap 'exit 2')
id=$(sbatch --parsable -o /dev/null --wrap 'touch started; sleep 100')
until_file started; until_state $id RUNNING; scancel $id; until_state $id CANCELLED; until_state $failed FAILED

### signals from scancel
#= out: step
script <<'END'
trap 'echo script; exit' USR2
srun bash -c 'trap "echo step; exit" USR1; touch started; while :; do sleep 0.1 & wait; done' 2>/dev/null
touch stepped; while :; do sleep 0.1; done
END
id=$(sbatch --parsable -o out job.sh)
until_file started; scancel -s USR1 $id; until_file stepped; scancel -b -s USR2 $id; until_state $id COMPLETED

### srun inside a job
#= 1: 1 2 0
#= status 5
script <<'END'
#SBATCH -n 2 -o out -e /dev/null
srun -l bash -c 'echo $SLURM_PROCID $SLURM_NTASKS $SLURM_STEP_ID' | sort
srun -n 1 -l printf unfinished
echo fed | srun --unbuffered cat
srun -n 1 -o 'step-%s-%2t' bash -c "$VARIABLES"' | grep -v CPUS_ON_NODE; echo error >&2'
srun -n 3 true || echo "too wide $?"
srun -n 1 bash -c 'kill -KILL $$'; echo "killed $?"
srun bash -c 'exit $((SLURM_PROCID + 4))'
END
run job.sh

### steps side by side
#= out: a
script <<'END'
#SBATCH -n 2 -o out -e /dev/null
srun -N1 -n1 --exclusive sh -c 'touch a; until [ -e b ]; do sleep 0.1; done' &
srun -N1 -n1 --exclusive sh -c 'touch b; until [ -e a ]; do sleep 0.1; done' &
wait; ls a b
END
run job.sh

### srun outside a job
#= status 3
#= FED
echo fed | srun tr a-z A-Z
srun bash -c "$VARIABLES"
srun -n 2 -l sh -c 'echo $SLURM_PROCID; exit $((SLURM_PROCID + 2))' | sort; echo "status ${PIPESTATUS[0]}"
srun -o f.log -e f.err printf '<%s>' '$HOME' '*'
srun sh -c 'kill -KILL $$'; echo "status $?"
